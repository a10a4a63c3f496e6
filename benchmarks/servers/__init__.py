"""Starting and stopping the servers, always on loopback and in a scratch folder."""

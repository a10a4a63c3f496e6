"""Paddle's pickle files. Reading one imports nothing that it names and calls nothing of its choosing."""

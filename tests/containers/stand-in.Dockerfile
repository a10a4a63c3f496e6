# In place of the images of HAProxy, SeaweedFS and PostgreSQL, with their users and folders.
ARG BASE
FROM $BASE
RUN apt-get update \
 && apt-get install --yes --no-install-recommends curl haproxy \
 && useradd --uid 1000 seaweed \
 && useradd --uid 999 postgres \
 && install --directory --owner seaweed /data \
 && install --directory --owner postgres --mode 700 /var/lib/postgresql/data
ARG PROGRAMS
ENV PATH=/usr/sbin:/usr/bin:$PROGRAMS/bin
WORKDIR /data

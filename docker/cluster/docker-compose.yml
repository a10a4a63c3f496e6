# Two servers behind a balancer, with PostgreSQL and SeaweedFS, on this host's loopback:
#   docker compose -f docker/cluster/docker-compose.yml up
x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  logging: {driver: local}

x-built: &built
  build: {context: ../.., dockerfile: docker/Dockerfile, target: cpu}
  pull_policy: build

services:
  # Each secret has a volume, so a service gets only those that it needs.
  secrets:
    <<: [*confined, *built]
    restart: "no"
    user: "0:0"  # a new volume is root's
    network_mode: none
    entrypoint: [sh, /make-secrets.sh, /secrets/token, /secrets/postgres, /secrets/s3]
    healthcheck: {disable: true}
    volumes:
      - ./make-secrets.sh:/make-secrets.sh:ro
      - token:/secrets/token
      - postgres-password:/secrets/postgres
      - s3-key:/secrets/s3

  # SeaweedFS answers before it syncs, so the file system has to.
  synchronous:
    <<: [*confined, *built]
    restart: "no"
    user: "0:0"
    cap_add: [SETUID]  # to become the volume's owner
    network_mode: none
    entrypoint: [python3, -I, /make_synchronous.py, /objects]
    environment:
      TENSORHOLD_ALLOW_UNSYNCED:
    healthcheck: {disable: true}
    volumes:
      - ./make_synchronous.py:/make_synchronous.py:ro
      - objects:/objects

  postgres:
    <<: *confined
    image: postgres:17.10-bookworm
    user: postgres
    environment:
      POSTGRES_USER: tensorhold
      POSTGRES_PASSWORD_FILE: /secrets/postgres/secret
    volumes:
      - postgres-password:/secrets/postgres:ro
      - catalog:/var/lib/postgresql/data
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    healthcheck:
      # Over TCP, because the instance that sets up the database listens on a Unix socket alone.
      # The image does not sync the rule that lets the servers in, so an early power cut would lock them out.
      test:
        - CMD-SHELL
        - pg_isready --host=127.0.0.1 --username=tensorhold && sync /var/lib/postgresql/data/pg_hba.conf
      interval: 5s
      start_period: 2m
    depends_on:
      secrets: {condition: service_completed_successfully}

  seaweedfs:
    <<: *confined
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    entrypoint: [sh, /seaweedfs.sh]
    volumes:
      - ./seaweedfs.sh:/seaweedfs.sh:ro
      - s3-key:/secrets/s3:ro
      - objects:/data
    tmpfs: [/tmp]
    healthcheck:
      test: [CMD-SHELL, "test -e /tmp/has-bucket && curl -fsS --noproxy '*' http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 2m
    depends_on:
      secrets: {condition: service_completed_successfully}
      synchronous: {condition: service_completed_successfully}

  server-1: &server
    <<: [*confined, *built]
    entrypoint: [tini, -s, --, sh, /tensorhold.sh]
    command: [serve]
    environment:
      TENSORHOLD_STORAGE: s3://tensorhold/store
      TENSORHOLD_CATALOG: postgresql://tensorhold@postgres/tensorhold
      TENSORHOLD_ADMIN_TOKEN_FILE: /secrets/token/secret
      # It listens on the containers' network, which only this host can reach.
      TENSORHOLD_INSECURE: "1"
      TENSORHOLD_CPU_BUDGET:
      AWS_ENDPOINT: http://seaweedfs:8333
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: tensorhold
      NO_PROXY: seaweedfs
      # Uploads that wait for a buffer go to the image's volume, since /tmp is memory.
      TMPDIR: /data
    volumes:
      - ./tensorhold.sh:/tensorhold.sh:ro
      - token:/secrets/token:ro
      - postgres-password:/secrets/postgres:ro
      - s3-key:/secrets/s3:ro
    tmpfs: [/tmp]
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}
  server-2: *server

  balancer:
    <<: *confined
    image: haproxy:3.2.26-alpine
    user: haproxy
    command: [haproxy, -f, /haproxy.cfg]
    ports:
      - 127.0.0.1:${TENSORHOLD_HTTP_PORT:-7470}:7470
      - 127.0.0.1:${TENSORHOLD_GRPC_PORT:-7471}:7471
    volumes: ["./haproxy.cfg:/haproxy.cfg:ro"]
    depends_on:
      server-1: {condition: service_healthy}
      server-2: {condition: service_healthy}

volumes:
  token:
  postgres-password:
  s3-key:
  catalog:
  objects:

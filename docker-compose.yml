# One server, on this host's loopback. docs/containers.md has the GPU, TLS and cluster set-ups.
services:
  tensorhold:
    build: {context: ., dockerfile: docker/Dockerfile, target: cpu}
    image: tensorhold:cpu
    pull_policy: build
    environment:
      # It listens on the container's network, which only this host can reach.
      TENSORHOLD_INSECURE: "1"
      TENSORHOLD_CPU_BUDGET:
    ports:
      - 127.0.0.1:${TENSORHOLD_HTTP_PORT:-7470}:7470
      - 127.0.0.1:${TENSORHOLD_GRPC_PORT:-7471}:7471
    volumes: ["data:/data"]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Requests get eight seconds to end, and then the store closes.
    stop_grace_period: 30s
    logging: {driver: local}

volumes:
  data:

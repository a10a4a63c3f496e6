# Admits other hosts, and only with TLS:
#   docker compose -f docker-compose.yml -f docker/tls.yml up
services:
  tensorhold:
    environment:
      TENSORHOLD_INSECURE: "0"
      TENSORHOLD_TLS_CERT: /tls/server.pem
      TENSORHOLD_TLS_KEY: /tls/server.key
    ports:
      - ${TENSORHOLD_ADDRESS:?give this host's IP address on the trainers' network}:${TENSORHOLD_HTTP_PORT:-7470}:7470
      - ${TENSORHOLD_ADDRESS}:${TENSORHOLD_GRPC_PORT:-7471}:7471
    volumes:
      - ${TENSORHOLD_TLS_FOLDER:?give the full path of the folder with server.pem and server.key}:/tls:ro

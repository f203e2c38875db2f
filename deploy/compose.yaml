# HAProxy, three replicas and PostgreSQL on one machine. See docs/operations.md.
#
#   deploy/make-secrets
#   docker compose -f deploy/compose.yaml up --build --wait
name: quantd

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  proxy:
    <<: *confined
    image: haproxy:2.6
    depends_on:
      quantd: {condition: service_healthy}
    environment:
      QUANTD_PROXY_CERT: /run/secrets/tls.crt
      QUANTD_PROXY_HTTP_LISTEN: ":8404"
      QUANTD_PROXY_REPLICA_CA: /run/secrets/ca.crt
      QUANTD_PROXY_REPLICA_DNS: quantd
    secrets:
      - ca.crt
      - tls.crt
      - {source: tls.key, target: tls.crt.key}
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    networks: [outside, inside]
    ports:
      - "${PUBLISH:-127.0.0.1:50051}:50051"
      - "127.0.0.1:8404:8404"
    stop_grace_period: 80s

  quantd:
    <<: *confined
    image: quantd
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile}
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      QUANTD_TLS_CERT: /run/secrets/tls.crt
      QUANTD_TLS_KEY: /run/secrets/tls.key
      QUANTD_TENANTS: /run/secrets/tenants.json
      # A service file, because libpq ignores a password file that more than its owner can read.
      QUANTD_STORE: postgresql:///?service=quantd
      PGSERVICEFILE: /run/secrets/pg_service.conf
      QUANTD_DRAIN_DELAY: 3s
      QUANTD_DRAIN_TIMEOUT: 60s
    secrets: [tls.crt, tls.key, tenants.json, pg_service.conf]
    networks: [inside]
    healthcheck:
      # The image has no HTTP client.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/8080 &&
          printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 &&
          grep -q '^HTTP/1.. 200' <&3
      interval: 5s
      timeout: 5s
      start_period: 1m
    stop_grace_period: 80s # More than the delay and the timeout together.
    deploy:
      replicas: 3
      resources:
        limits: {memory: 8G} # The memory budget is half of this.

  postgres:
    image: postgres:17
    restart: unless-stopped
    # Each replica takes up to 17 connections, and the proxy uses up to 16 replicas.
    command: [postgres, -c, max_connections=300, -c, shared_buffers=512MB, -c, max_wal_size=4GB]
    environment:
      POSTGRES_USER: quantd
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres-password
    secrets: [postgres-password]
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [inside]
    healthcheck:
      # Over TCP, since the server that sets up a new database answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=quantd]
      interval: 2s
      start_period: 1m
    shm_size: 256m
    stop_grace_period: 1m

networks:
  outside: {}
  inside: {internal: true}

volumes:
  database: {}

secrets:
  ca.crt: {file: "${SECRETS:-./secrets}/ca.crt"}
  tls.crt: {file: "${SECRETS:-./secrets}/tls.crt"}
  tls.key: {file: "${SECRETS:-./secrets}/tls.key"}
  tenants.json: {file: "${SECRETS:-./secrets}/tenants.json"}
  pg_service.conf: {file: "${SECRETS:-./secrets}/pg_service.conf"}
  postgres-password: {file: "${SECRETS:-./secrets}/postgres-password"}

# One broker and two workers, for trying things out. Only loopback ports are published.
#   RESLEDGER_TOKEN=$(openssl rand -hex 16) docker compose -f infra/deploy/compose.yaml up
name: resledger

x-worker: &worker
  build:
    context: ../..
    dockerfile: infra/deploy/Dockerfile
  environment:
    RESLEDGER_FROM: kafka://kafka:19092/cluster
    RESLEDGER_TOKEN: ${RESLEDGER_TOKEN:?choose a token of 16 characters or more}
    RESLEDGER_NO_TLS: "1"  # The workers' network does not leave this machine.
  volumes: ["history:/var/lib/state"]  # Shared, so a partition that moves keeps its history.
  depends_on:
    kafka:
      condition: service_healthy
  restart: on-failure

services:
  kafka:
    image: apache/kafka:4.0.1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server localhost:19092
      interval: 10s
      retries: 12

  worker-1:
    <<: *worker
    command: [worker, --host, 0.0.0.0, --advertise, "http://worker-1:6066"]
    ports: ["127.0.0.1:6066:6066"]

  worker-2:
    <<: *worker
    command: [worker, --host, 0.0.0.0, --advertise, "http://worker-2:6066"]
    ports: ["127.0.0.1:6067:6066"]

volumes:
  history:
  kafka:

# The Django shop and its services. `make .env` writes the secrets that this file needs.
name: celery-sagas

x-app: &app
  build: .
  init: true
  restart: unless-stopped
  environment: &environment
    DATABASE_URL: postgresql://shop:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/shop
    CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
    CELERY_APP: examples.django_shop
    SAGA_SECRET_KEYS: ${SAGA_SECRET_KEYS:?run make .env}
    SHOP_DATA: /data
  volumes: ["providers:/data"]  # the fake providers' ledger
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-patience: &patience
  interval: 30s
  timeout: 20s
  start_period: 30s

x-worker: &worker
  <<: *app
  stop_grace_period: 45s  # longer than any step's timeout, so that a stop is never a kill
  healthcheck:
    <<: *patience
    test: celery inspect ping --timeout 10 --destination "$$QUEUE@$$(hostname)"
  command: sh -c 'exec celery worker -l info -c 4 -Q "$$QUEUE" -n "$$QUEUE@%h"'

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: postgres -c max_connections=200
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U shop
      interval: 5s
      retries: 12

  redis:  # needs no volume: a lost message is sent again from the database
    image: redis:7
    user: redis
    restart: unless-stopped
    command: sh -c 'exec redis-server --save "" --requirepass "$$REDISCLI_AUTH"'
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 5s

  migrate:
    <<: *app
    restart: "no"
    command: python -m examples.django_shop migrate
    depends_on:
      postgres: {condition: service_healthy}

  coordinator:
    <<: *worker
    environment: {<<: *environment, QUEUE: celery}
  inventory:
    <<: *worker
    environment: {<<: *environment, QUEUE: inventory}
  payments:
    <<: *worker
    environment: {<<: *environment, QUEUE: payments}
  shipping:
    <<: *worker
    environment: {<<: *environment, QUEUE: shipping}
  notifications:
    <<: *worker
    environment: {<<: *environment, QUEUE: notifications}

  beat:
    <<: *app
    command: celery beat -l warning --schedule /data/schedule
    healthcheck:  # beat saves its schedule every three minutes
      <<: *patience
      test: find /data -name 'schedule*' -mmin -5 | grep -q .

  flower:
    <<: *app
    command: celery flower --address=0.0.0.0 --port=5555
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?run make .env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *patience
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"

  dashboard:
    <<: *app
    command: sagas dashboard --host 0.0.0.0 --port 8555
    environment:
      <<: *environment
      SAGA_DASHBOARD_TOKEN: ${SAGA_DASHBOARD_TOKEN:?run make .env}
    ports: ["127.0.0.1:8555:8555"]
    healthcheck:  # not /health, which fails with the workers, when the dashboard is needed most
      <<: *patience
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:8555/login')"

  web:
    <<: *app
    command: gunicorn --bind 0.0.0.0:8000 --workers 2 --threads 4 examples.django_shop.wsgi
    environment:
      <<: *environment
      DJANGO_SECRET_KEY: ${DJANGO_SECRET_KEY:?run make .env}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *patience
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"

volumes:
  postgres:
  providers:

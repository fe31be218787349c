FROM python:3.11-slim

RUN useradd --uid 10001 --create-home shop && install -d -o shop -m 700 /data
WORKDIR /app

COPY pyproject.toml constraints.txt README.md ./
COPY sagas sagas
RUN pip install --no-cache-dir -c constraints.txt '.[django,flower,prometheus,redis]' gunicorn && rm -r sagas

COPY celeryconfig.py ./
COPY workers workers
COPY examples examples

USER shop
ENV PYTHONUNBUFFERED=1

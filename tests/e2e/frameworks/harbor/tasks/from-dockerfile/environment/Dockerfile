FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends jq
COPY orders.json /data/
COPY total /opt/tools/
ENV PATH=/opt/tools:$PATH ORDERS=/data/orders.json
RUN useradd --create-home clerk && install -d -o clerk /app
USER clerk
WORKDIR /app

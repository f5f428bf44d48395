# Stands in for python:3.11-slim as a user's image. Its pip and uv find their packages on the node.
FROM localhost/python:1
RUN python3 -m venv --system-site-packages /usr/local && rm /etc/pip.conf
ENV LANG=C.UTF-8 PIP_NO_INDEX=1 PIP_FIND_LINKS=http://10.244.0.1:8000/harness/ PIP_TRUSTED_HOST=10.244.0.1 \
    UV_DEFAULT_INDEX=http://10.244.0.1:8000/no-index/ UV_FIND_LINKS=http://10.244.0.1:8000/harness/
CMD ["python3"]

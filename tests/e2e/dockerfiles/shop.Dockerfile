# A user's image with no Python: its own entrypoint, user, folder, and variables that would break a Python.
FROM localhost/debian:1
ARG EDITION
COPY --from=tools bin/busybox /usr/local/bin/busybox
RUN useradd --uid 1234 --create-home shop \
    && mkdir /broken && echo 'not a library' > /broken/libz.so.1 && echo 'raise SystemExit' > /broken/json.py
ENV EDITION=$EDITION PYTHONHOME=/broken PYTHONPATH=/broken LD_LIBRARY_PATH=/broken
USER 1234
WORKDIR /home/shop
ENTRYPOINT ["sh", "-c", "echo \"$0 $EDITION, served by $(id -un)\" > index.html && exec busybox httpd -f -p 8000"]
CMD ["edition"]

# A company's image, which only its registry's users may read.
FROM localhost/debian:1
RUN echo 'for our eyes only' > /formula

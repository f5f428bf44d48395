FROM python:3.11-slim
WORKDIR /work
COPY factors.txt .
RUN python -c "import math; print(math.prod(map(int, open('factors.txt'))))" > product.txt
CMD ["python3"]

#!/bin/bash
python -c "import math; print(math.prod(map(int, open(0))))" < factors.txt > answer.txt

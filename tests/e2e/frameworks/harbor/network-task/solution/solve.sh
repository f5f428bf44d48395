#!/bin/bash
python reach.py > answer.txt

#!/bin/bash
total "$ORDERS" > answer.txt

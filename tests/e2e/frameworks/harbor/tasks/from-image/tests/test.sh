#!/bin/bash
echo "$(stat -c %U /app/answer.txt) wrote $(cat /app/answer.txt)"
[ "$(cat /app/answer.txt)" = 42 ]
echo $((!$?)) > /logs/verifier/reward.txt

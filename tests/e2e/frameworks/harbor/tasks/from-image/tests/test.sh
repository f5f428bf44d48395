#!/bin/bash
echo "$(stat -c %U /srv/answer.txt) wrote $(cat /srv/answer.txt)"
[ "$(cat /srv/answer.txt)" = 42 ]
echo $((!$?)) > /logs/verifier/reward.txt

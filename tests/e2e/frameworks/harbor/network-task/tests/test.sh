#!/bin/bash
cat /srv/answer.txt && python /srv/reach.py
echo $((!$?)) > /logs/verifier/reward.txt

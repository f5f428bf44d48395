# Gives the stock images their user, that user's Python, and a sudo that allows nothing yet.
set -eu
cd "$(dirname "$0")"

useradd --uid 1000 --user-group --create-home --shell /bin/bash user

python3 -m venv /opt/sandfleet
# Behind its own packages it finds the agent's, such as ipykernel, which pip can shadow but not change.
# For that, their path must not begin with /opt/sandfleet, or pip takes them for its own.
packages=$(cd /opt/sandfleet && echo lib/python3*/site-packages)
echo "/opt/agent/$packages" > "/opt/sandfleet/$packages/agent.pth"
printf '#!/bin/sh\nexec /opt/sandfleet/bin/python -m %s "$@"\n' IPython > /opt/sandfleet/bin/ipython
printf '#!/bin/sh\nexec /opt/sandfleet/bin/python -m %s "$@"\n' jupyter > /opt/sandfleet/bin/jupyter
chmod +x /opt/sandfleet/bin/ipython /opt/sandfleet/bin/jupyter

# The OpenAI Agents SDK works there by default, and an agent that is not root could not make it.
mkdir -p /workspace

chown -R 1000:0 /home/user /opt/sandfleet /workspace
chmod -R g=u /home/user /opt/sandfleet /workspace

install -m 644 profile.sh /etc/profile.d/sandfleet.sh
install -m 440 sudoers /etc/sudoers.d/sandfleet
install -m 755 sudo.sh /usr/local/bin/sudo
chmod 755 /etc/sudoers.d

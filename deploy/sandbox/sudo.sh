#!/bin/sh
# Says why sudo is off, where the real one would ask for a password that does not exist.
if [ ! -e /etc/sudoers.d/sandfleet-user ] && ! /usr/bin/sudo -n -l > /dev/null 2>&1; then
    echo "sudo is off in this sandbox. Its pool needs a user namespace (hostUsers: false)," \
        "runAsUser: 0 and a writable root file system." >&2
    exit 1
fi
exec /usr/bin/sudo "$@"

# Debian's profile replaces PATH, so `su -` and `sudo -i` would find another Python and no Node.
case ":$PATH:" in
    *:/opt/sandfleet/bin:*) ;;
    *)
        # `user` owns these folders, so they are for root only where `user` may be root anyway.
        if [ "$(/usr/bin/id -u)" != 0 ] || [ -e /etc/sudoers.d/sandfleet-user ]; then
            PATH=/opt/sandfleet/bin:/opt/node/bin:$PATH
        fi
        ;;
esac

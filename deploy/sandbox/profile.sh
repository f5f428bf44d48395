# Debian's profile replaces PATH, so `su -` and `sudo -i` would find another Python and no Node.
case ":$PATH:" in
    *:/opt/sandfleet/bin:*) ;;
    *) PATH=/opt/sandfleet/bin:/opt/node/bin:$PATH ;;
esac

# A local sandbox's sudo. It changes who the caller appears to be, in a user namespace, and grants nothing.
name=root login= shell= keep_home=
while [ $# -gt 0 ]; do
    case $1 in
        --) shift; break ;;
        -u | --user) name=${2:?sudo: $1 needs a name}; shift ;;
        --user=*) name=${1#*=} ;;
        -u?*) name=${1#-u} ;;
        --login) login=1 ;;
        --shell) shell=1 ;;
        --preserve-env) keep_home=1 ;;
        --preserve-env=* | --non-interactive | --set-home | --stdin | --validate) ;;
        -*[!EHKSiknsv]*) echo "sudo: a local sandbox's sudo has no option $1" >&2; exit 1 ;;
        -*)
            case $1 in *i*) login=1 ;; *s*) shell=1 ;; esac
            case $1 in *H*) keep_home= ;; *E*) keep_home=1 ;; esac
            ;;
        *) break ;;
    esac
    shift
done
case $name in
    root) id=0 home=/root ;;
    user) id=1000 home=/home/user ;;
    *) echo "sudo: a local sandbox has only the users root and user, not $name" >&2; exit 1 ;;
esac
export SUDO_USER="${USER:-user}" USER="$name" LOGNAME="$name"
export TAR_OPTIONS="--no-same-owner ${TAR_OPTIONS-}"  # No other owner exists here.
[ -n "$keep_home" ] && [ -z "$login" ] || export HOME="$home"
[ -z "$login" ] || cd "$home" || exit
if [ $# -eq 0 ]; then
    [ -n "$login$shell" ] || exit 0
    set -- bash
elif [ $# -eq 1 ] && [ -n "$login$shell" ]; then
    set -- bash -c "$1"
fi
exec "${unshare:?}" --map-user=$id --map-group=$id /usr/bin/env -- "$@"

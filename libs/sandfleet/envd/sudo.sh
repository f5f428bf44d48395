# sudo's common options. sudo.py says what comes before this.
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
        -*[!EHKSiknsv]*) echo "sudo: this stand-in for sudo has no option $1" >&2; exit 1 ;;
        -*)
            case $1 in *i*) login=1 ;; *s*) shell=1 ;; esac
            case $1 in *H*) keep_home= ;; *E*) keep_home=1 ;; esac
            ;;
        *) break ;;
    esac
    shift
done
find_home || exit
export SUDO_USER="${USER:-user}" USER="$name" LOGNAME="$name"
[ -n "$keep_home" ] && [ -z "$login" ] || export HOME="$home"
[ -z "$login" ] || cd "$home" || exit
if [ $# -eq 0 ]; then
    [ -n "$login$shell" ] || exit 0
    set -- bash
elif [ $# -eq 1 ] && [ -n "$login$shell" ]; then
    set -- bash -c "$1"
fi
become /usr/bin/env -- "$@"

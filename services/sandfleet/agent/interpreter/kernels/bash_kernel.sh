# What bash.py gives each shell first. $__state is a file, and $__reports a descriptor.
shopt -s expand_aliases

__begin_cell() {
    trap 'exit 130' INT
    trap '{ __leave_shell; } 2>/dev/null' EXIT
    __exit_trap=$(trap -p EXIT)
}

# A script's header and traps are not meant for later cells.
__reset() {
    trap : INT
    trap - ERR
    set +euvx +o pipefail
    IFS=$' \t\n'
}

# It fails if the cell has set an EXIT trap.
__end_cell() {
    __status=$1
    __reset
    __save
    [[ $(trap -p EXIT) == "$__exit_trap" ]] && builtin echo "$1" >&"$__reports"
}

__leave_shell() {
    __reset
    if ((${#FUNCNAME[@]} > 2)); then __drop_locals; fi
    __save
    builtin echo >&"$__reports"
}

# Without the shell's own, which the next one sets for itself.
__list_variables() {
    compgen -v >|"$__state"
    mapfile -t __names <"$__state"
    for __name in "${!__names[@]}"; do
        case ${__names[__name]} in
        BASH_ENV) ;;
        BASH | BASH_* | BASHOPTS | BASHPID | SHELLOPTS | EUID | UID | PPID | GROUPS | FUNCNAME | LINENO | HISTCMD | \
            RANDOM | SRANDOM | SECONDS | EPOCH* | PIPESTATUS | DIRSTACK | _ | __name | __names)
            unset '__names[__name]'
            ;;
        esac
    done
}

# A function that exits still has its locals, which hide the globals. Those are told by a mark.
__drop_locals() {
    __list_variables
    for __name in "${__names[@]}"; do
        if [[ -R $__name ]]; then continue; fi
        declare -gt "$__name"
        for _ in "${FUNCNAME[@]}"; do [[ ${!__name@a} == *t* ]] || unset -v "$__name"; done
        declare -g +t "$__name"
    done
}

# Writes a script that gives another shell this one's state.
__save() {
    __list_variables
    {
        builtin printf 'builtin cd -- %q\n' "$PWD"
        declare -p "${__names[@]}"
        builtin echo '[[ . -ef $PWD ]] || builtin cd -P .' # The folder may be gone.
        builtin echo 'shopt -s extglob' # Functions may need it to be parsed.
        declare -f
        shopt -p
        set +o
        alias -p
        umask -p
    } >|"$__state"
}

# What the .deb and the .rpm do to the service. `cargo xtask dist` puts this into each of their scripts.

unit=colo-agent.service

say() { echo "colo: $*" >&2; }

# A chroot may have the host's /run, or a copy of a journal. The running kernel is none of its business.
is_live() { [ "$(stat -L -c %d:%i /proc/1/root 2>/dev/null)" = "$(stat -c %d:%i /)" ]; }

has_systemd() { [ -d /run/systemd/system ] && is_live; }

# A crash or a hand-over leaves one.
has_journal() { [ -e /var/lib/colo/journal.json ] || [ -e /var/lib/colo/journal.copy.json ]; }

has_systemctl() { command -v systemctl >/dev/null; }

has_agent() { [ -e /run/colo/agent.lock ] && ! flock --nonblock /run/colo/agent.lock true; }

# Debian's way to forbid a start or a restart. 104 is "no opinion".
policy_allows() {
    [ ! -x /usr/sbin/policy-rc.d ] || /usr/sbin/policy-rc.d colo-agent "$1" || [ $? = 104 ]
}

warn_of_other_copies() {
    for file in /usr/local/bin/colo /usr/local/bin/colo-agent \
        /usr/local/lib/systemd/system/$unit /etc/systemd/system/$unit; do
        [ ! -f "$file" ] || say "$file is used in place of the package's; remove it unless you mean that"
    done
}

# The machine's presets decide whether the service runs.
first_install() {
    has_systemctl || return 0
    systemctl --quiet --no-reload preset $unit || true
    has_systemd || return 0
    systemctl daemon-reload
    if has_agent; then
        say "an agent is running already, and was left alone"
    elif systemctl --quiet is-enabled $unit && policy_allows start; then
        systemctl start $unit || say "the agent did not start: see \`colo doctor\` and \`journalctl -u colo-agent\`"
    fi
}

# Replaces a running agent. With `hand-over`, protection stays in force meanwhile.
replace_agent() {
    has_systemd || return 0
    systemctl daemon-reload
    systemctl --quiet is-active $unit && policy_allows restart || return 0
    if [ -e /etc/colo/colo.toml ] && ! /usr/bin/colo check /etc/colo/colo.toml >/dev/null; then
        say "this version refuses the config, so the old agent is still running; mend the file, and install again"
        return 1
    fi
    [ "$1" != hand-over ] || touch /run/colo/keep-on-exit
    systemctl restart $unit && return
    rm -f /run/colo/keep-on-exit
    say "the new agent did not start: see \`journalctl -u colo-agent\`; \`colo restore\` lifts what is still in force"
    return 1
}

before_removal() {
    if has_systemd; then
        systemctl stop $unit
        systemctl reset-failed $unit 2>/dev/null || true
        # Stopping the slice would stop whatever is in it.
        [ -n "$(systemctl show --value --property=RequiredBy colo.slice)" ] || systemctl stop colo.slice
    fi
    if has_agent; then
        say "an agent that is not this package's service is running, and was left alone"
    elif is_live && has_journal; then
        if ! /usr/bin/colo restore; then
            say "the package stays, since \`colo restore\` is still needed; mend the cause, and remove it again"
            return 1
        fi
    elif has_systemd; then
        # systemd still remembers the detached jobs that have ended.
        /usr/bin/colo restore >/dev/null || true
    fi
    ! has_systemctl || systemctl --quiet --no-reload disable $unit
}

after_removal() {
    has_systemd || return 0
    has_agent || rm -rf /run/colo
    systemctl daemon-reload
}

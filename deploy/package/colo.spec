Name: colo
Version: @VERSION@
Release: @REVISION@
Summary: Node isolation for batch jobs beside online services
License: MIT OR Apache-2.0
AutoReqProv: no
Requires(post): /usr/bin/flock
Requires(preun): /usr/bin/flock
Requires(postun): /usr/bin/flock

%description
Colo lets batch jobs use the CPU, cache, memory, disk and network that online
services leave idle, and takes them back when a service wants them. It needs
Linux 6.1 or later.

%install
cp -a %{_topdir}/tree/. %{buildroot}

%post
set -e
@FUNCTIONS@
warn_of_other_copies
if [ "$1" = 1 ]; then first_install; else replace_agent hand-over; fi

%preun
set -e
@FUNCTIONS@
[ "$1" != 0 ] || before_removal

%postun
set -e
@FUNCTIONS@
[ "$1" != 0 ] || after_removal

%files
%dir /etc/colo
%config(noreplace) /etc/colo/colo.toml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/*/*
%license /usr/share/licenses/colo
%doc /usr/share/doc/colo

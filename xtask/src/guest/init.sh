#!/busybox sh
# The guest's init: the host's root, read-only, under a tmpfs overlay; then the jobs.
# If it exits the kernel panics, and that ends QEMU.
set -e
/busybox mkdir -p /bin /lower /upper /new
/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done

share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }
share root /lower ro,cache=loose
mount -t tmpfs tmpfs /upper
mkdir /upper/data /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/data,workdir=/upper/work overlay /new

cd /new
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs devtmpfs dev
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t bpf bpf sys/fs/bpf
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs tmpfs tmp
# Hide the host's own Colo, if it has one, and its module settings.
rm -rf etc/colo var/lib/colo etc/modprobe.d
mkdir -p run/share run/bin usr/lib/modules etc/modprobe.d
share share run/share cache=none
share modules usr/lib/modules ro,cache=loose
cp run/share/bin/* run/bin
ip link set lo up

export PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin
# The shell stays as PID 1, to reap orphans. xtask ends the guest once it has read the last event.
exec /busybox switch_root /new /bin/sh -c 'colo-lab jobs && sleep infinity'

#!/usr/bin/env bash
# Runs a Linux program on an emulated CPU with AVX-512 and VNNI, for machines that lack them.
#
# Usage: .ci/emulate-avx512.sh PROGRAM [ARGS...]
# The guest has one core, 1 GiB, no network, and none of the host's environment or other files.
# The program's stdout and stderr both arrive on stdout. The exit code is the program's, 124 after
# KVATTN_EMULATE_TIMEOUT seconds (default 1800, boot included), or 125 if the guest fails.
# Unlike a real CPU, Bochs 2.7 faults on masked-off memory lanes of vcvtph2ps and vpmov[sz]x, and
# rounds ties wrongly in vcvtps2ph. Tests that depend on those fail under it.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"

fail() { echo "kvattn: $2" >&2 && exit "$1"; }
(($#)) || fail 2 "usage: $0 PROGRAM [ARGS...]"
program=$(type -P -- "$1") || fail 127 "not an executable file: $1"
limit=${KVATTN_EMULATE_TIMEOUT:-1800}
[[ $limit =~ ^[0-9]+$ ]] || fail 2 "KVATTN_EMULATE_TIMEOUT is not a number of seconds: $limit"
install_missing bochs bochs-term bochsbios vgabios busybox-static cpio isolinux \
  syslinux-common xorriso

cache=$root/build/emulate-avx512
mkdir -p "$cache"
work=$(mktemp -d "$cache/run.XXXXXX")
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm -rf "$work"' EXIT
mkdir -p "$work"/{iso,guest/{app,bin,dev,libs,lib64,proc,sys,tmp}}
cp "$program" "$work/guest/app/"
# The guest has no ld.so.cache, so the libraries share one directory on LD_LIBRARY_PATH.
{ ldd "$program" 2>/dev/null || true; } | sed -n 's/.* => \(.*\) (0x.*/\1/p' |
  xargs -r -d '\n' cp -t "$work/guest/libs"
cd "$work"
cp /lib64/ld-linux-x86-64.so.2 guest/lib64/
cp /bin/busybox guest/bin/

if [[ ! -f $cache/vmlinuz ]]; then
  # Unpacked and not installed, which would change how the host boots.
  kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
  echo "kvattn: downloading the guest's kernel with apt: $kernel" >&2
  apt-get download -qq "$kernel" 2>log || fail 125 "$(cat log) (try apt-get update)"
  dpkg-deb --fsys-tarfile ./*.deb | tar -x ./boot
  mv boot/vmlinuz-* "$cache/vmlinuz"
fi

words=
for word in "/app/${program##*/}" "${@:2}"; do words+=" '${word//\'/\'\\\'\'}'"; done
# The program has a serial port to itself, which keeps the kernel's messages out of its output.
cat >guest/init <<INIT
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; cd /tmp
grep -q avx512_vnni /proc/cpuinfo || { echo 'the kernel turned AVX-512 off'; exit; }
stty -F /dev/ttyS1 115200 raw -echo
(TERM=dumb LD_LIBRARY_PATH=/libs exec $words) </dev/null >/dev/ttyS1 2>&1
echo "exit code \$?" >/dev/ttyS0
reboot -f
INIT
chmod +x guest/init
(cd guest && find . | cpio --quiet -o -H newc -R 0:0) >iso/initrd
cp "$cache/vmlinuz" /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 iso/
# Linux turns AVX off if it sees Bochs's wrong XSAVE sizes (compacted, PKU), and hangs on its FSRM.
# A reboot or a panic is a triple fault, which ends Bochs. The other options shorten the boot.
echo "default /vmlinuz initrd=/initrd console=ttyS0,115200 clearcpuid=xsaves,xsavec,pku,fsrm" \
  "panic=-1 reboot=t quiet mitigations=off nokaslr cryptomgr.notests edd=off lsm=capability" \
  "initcall_blacklist=ftrace_check_for_weak_functions,trace_eval_init,cubictcp_register" \
  >iso/isolinux.cfg
xorriso -report_about SORRY -as mkisofs -o boot.iso -b isolinux.bin -no-emul-boot \
  -boot-load-size 4 -boot-info-table iso 2>log || fail 125 "$(cat log)"

# Debian's Bochs has no "nogui" display; "term" needs neither a window nor a listening socket.
cat >bochsrc <<RC
cpu: model=corei7_icelake_u, ips=100000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=output
display_library: term
sound: driver=dummy
error: action=ignore
panic: action=fatal
RC
touch console output
# It is also built with its debugger, which waits for a "continue".
TERM=vt100 timeout --foreground -k 1 "$limit" \
  bochs-bin -q -f bochsrc -rc <(printf 'c\nq\n') </dev/null &>log &
bochs=$!
tail -c +1 -f -s 0.1 --pid="$bochs" output
wait "$bochs" && status=0 || status=$?
code=$(sed -n 's/^exit code \([0-9]*\).*/\1/p' console)
[[ -z $code ]] || exit "$code"
((status != 124 && status != 137)) || fail 124 "timed out after $limit s (KVATTN_EMULATE_TIMEOUT)"
tail -n 30 console log >&2
fail 125 "the guest stopped before the program finished"

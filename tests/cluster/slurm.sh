#!/bin/bash
# Start a one-node SLURM cluster whose state is all under /run. Call it as root, inside new network, mount,
# host-name and process namespaces, as test_slurm.py does. Needs Debian's slurmctld, slurmd, slurm-client,
# munge and libpmix-dev. Clients need SLURM_CONF=/run/slurm.conf.
set -euo pipefail
[ "$(ip -o link show up | wc -l)" -eq 1 ] || { echo "run this in a network namespace of its own" >&2; exit 1; }

hostname localhost
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, SLURM's name look-ups find no IPv4
mount -t tmpfs -o mode=755 slurm /run
mkdir /run/{munge,state,spool}

export SLURM_CONF=/run/slurm.conf
cat >"$SLURM_CONF" <<'END'
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
MailProg=/bin/true
# A requeued job waits until its credential has expired: two minutes by default.
AuthInfo=cred_expire=20
SchedulerParameters=batch_sched_delay=0,sched_interval=2
MessageTimeout=60
# No cgroups, and more CPUs than the machine may have.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost CPUs=8
PartitionName=all Nodes=localhost Default=YES
END

mungekey --create --keyfile=/run/munge.key
munged --force --key-file=/run/munge.key --log-file=/run/munged.log --seed-file=/run/munge.seed
slurmctld
slurmd
for _ in {1..240}; do
    [ "$(sinfo --noheader --format=%t)" = idle ] && exit
    sleep 0.5
done
tail /run/slurm*.log >&2
exit 1

# One stage of a chaos case: stage.sh STAGE HABIT [share]. It writes what it really did to the ledger.
stage=$1 habit=$2 card=${NPUFLOW_CARD:--} here="$NPUFLOW_CASE.$1"
cd "$CHAOS_ROUND" || exit 99
say() { echo "$1 $NPUFLOW_CASE $stage $card" >> ledger; }

# Every process of this run inherits these locks, so the kernel sees any overlap.
fd=2
take() {
    fd=$((fd + 1))
    eval "exec $fd> $1" && flock -n $2 $fd
}

say start
IFS=,
for each in $NPUFLOW_CARD; do take "card.$each" ${3:+--shared} || say overlap; done
if [ "$3" ]; then take "half.a.$card" || take "half.b.$card" || say overlap; fi
if [ "$stage" = run ]; then
    for each in $CHAOS_LOCKS; do take "name.$each" || say overlap; done
fi

case $habit in
stray) sleep 120 & ;;
deaf) (trap '' TERM; exec sleep 120) & ;;
daemon) (trap '' TERM; exec env -i setsid sleep 120 > /dev/null 2>&1) & ;;
esac

if mv "trap.$here" "taken.$here" 2> /dev/null; then
    echo "$$ $card" > "draft.$here" && mv "draft.$here" "sprung.$here"
    until [ -e "go.$here" ]; do sleep 0.02; done
fi

for each in $NPUFLOW_CARD; do
    if [ -e "wedged.$each" ]; then
        grep -q hang "wedged.$each" && sleep 120
        exit 1
    fi
done
sleep 0.03
case $habit in
broken) exit 1 ;;
hangs) sleep 120 ;;
flaky) mkdir "tried.$here" 2> /dev/null && exit 1 ;;
esac
say ok

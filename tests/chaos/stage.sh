# One stage of a chaos case: stage.sh STAGE HABIT [share]. It writes what it really did to the ledger.
stage=$1 habit=$2 card=${NPUFLOW_CARD:--} here="$NPUFLOW_CASE.$1"
cd "$CHAOS_ROUND" || exit 99
say() { echo "$1 $NPUFLOW_CASE $stage $card" >> ledger; }
fail() { say failed; exit 1; }

await_fault() {
    if mv "trap.$here" "taken.$here" 2> /dev/null; then
        echo "$$ $card" > "draft.$here" && mv "draft.$here" "sprung.$here"
        until [ -e "go.$here" ]; do sleep 0.02; done
    fi
}

# Every process of this run inherits these locks, so the kernel sees any overlap.
take() { exec {fd}> "$1" && flock -n $2 $fd; }
take_one_of() {
    for ((n = 0; n < $2; n++)); do take "$1.$n" && return; done
    false
}

[ "$stage" = collect ] && { await_fault; exit 0; }

say start
IFS=,
shared=${3:+--shared}
((CHAOS_SLOTS > 1)) && shared=--shared
for each in $NPUFLOW_CARD; do
    take "card.$each" $shared || say overlap
    if [ "$3" ]; then
        take_one_of "half.$each" $((2 * CHAOS_SLOTS)) || say overlap
    else
        take_one_of "slot.$each" "$CHAOS_SLOTS" || say overlap
    fi
    if [ "$habit" != hungry ]; then
        take "memory.$each" --shared
    elif ! take "memory.$each"; then
        say crowded
        echo "CUDA error: out of memory"
        exit 42
    fi
done
if [ "$stage" = run ]; then
    for each in $CHAOS_LOCKS; do take "name.$each" || say overlap; done
fi

case $habit in
stray) sleep 120 & ;;
deaf) (trap '' TERM; exec sleep 120) & ;;
daemon) (trap '' TERM; exec env -i setsid sleep 120 > /dev/null 2>&1) & ;;
esac

await_fault
for each in $NPUFLOW_CARD; do
    if [ -e "wedged.$each" ]; then
        grep -q hang "wedged.$each" && sleep 120
        fail
    fi
done
sleep 0.03
case $habit in
broken) fail ;;
hangs) sleep 120 ;;
flaky) mkdir "tried.$here" 2> /dev/null && fail ;;
esac
say ok

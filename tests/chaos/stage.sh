# One stage of a chaos case: stage.sh STAGE HABIT. It writes what it really did to the ledger.
stage=$1 habit=$2 card=${NPUFLOW_CARD:--} here="$NPUFLOW_CASE.$1"
cd "$CHAOS_ROUND" || exit 99
say() { echo "$1 $NPUFLOW_CASE $stage $card" >> ledger; }

say start
if [ "$card" != - ]; then
    # Every process of this run inherits the lock, so the kernel sees any overlap.
    exec 9> "card.$card"
    flock -n 9 || say overlap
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

if [ -e "wedged.$card" ]; then
    grep -q hang "wedged.$card" && sleep 120
    exit 1
fi
sleep 0.03
case $habit in
broken) exit 1 ;;
hangs) sleep 120 ;;
flaky) mkdir "tried.$here" 2> /dev/null && exit 1 ;;
esac
say ok

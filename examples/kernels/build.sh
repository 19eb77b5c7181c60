# build.sh library | build.sh driver KERNEL. All output goes to the case's own work folder.
set -eu
export TMPDIR="$NPUFLOW_WORK_DIR"

compile() {
    cc -std=c11 -O2 -Wall -Wextra -Isrc "$@" -lm
}

if [ "$1" = library ]; then
    compile -shared -fPIC src/*.c -o "$NPUFLOW_WORK_DIR/libkernels.so"
else
    # Linked by its full path, so that the driver finds the library with no search path.
    compile -DROWS="$rows" -DCOLS="$cols" -DDEPTH="${depth:-0}" "drivers/$2.c" \
        "$NPUFLOW_WORK_ROOT/libkernels/libkernels.so" -o "$NPUFLOW_WORK_DIR/driver"
fi

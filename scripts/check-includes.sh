#!/bin/sh
# Fails if a file in src/ includes a header from a layer above its own, or from a sibling operation.
set -eu
cd "$(dirname "$0")/../src"

find . -name '*.[ch]' -exec grep -Hn '^ *# *include "' {} + | awk -F'[:"]' '
    # An operation is a folder or a file in ops/. Any other folder of src/ is one component.
    function component(path, parts) {
        split(path, parts, "/")
        return parts[1] == "ops" ? "ops/" parts[2] : parts[1]
    }
    function layer(name) { return name in layers ? layers[name] : name ~ /^ops\// ? 6 : 0 }
    BEGIN { for (i = split("suregrad.h base kernels runtime ops/matmul", names, " "); i; i--) layers[names[i]] = i }
    {
        file = substr($1, 3); from = component(file); to = component($4)
        if ($4 ~ /\.\./ || !layer(to) || (from != to && layer(to) >= layer(from))) {
            print "src/" file ":" $2 ": " from " may not include " $4
            failed = 1
        }
    }
    END {
        if (failed) print "Includes start at src/ and point left: base < kernels < runtime < ops/matmul < ops/*"
        exit failed || NR == 0
    }' >&2

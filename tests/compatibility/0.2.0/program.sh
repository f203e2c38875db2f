#!/usr/bin/env bash
# A user of what release 0.2.0 added to quantd and quantctl. Later releases must run it as it is.
#
# ../test_releases.py says what it finds in its folder. It also needs jq, curl and python3.
#
# shellcheck disable=SC2016  # The variables in single quotes are jq's.
set -Eeuo pipefail
trap 'echo "$0: line $LINENO failed, called from ${BASH_LINENO[*]}: $BASH_COMMAND" >&2' ERR
trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT

# holds FILTER [FILE]: of the JSON in the file, or on standard input.
holds() {
  jq --exit-status --null-input "[input | $1] == [true]" "${@:2}" >/dev/null
}

# address_of EVENT: waits for that line of the server's log.
address_of() {
  local deadline=$((SECONDS + 60))
  until jq --raw-input --raw-output --arg event "$1" \
    'fromjson? | select(.event == $event).address' server.log | grep .; do
    ((SECONDS < deadline)) || return 1
    sleep 0.05
  done
}

# tensors FILE NAME=ROWSxCOLUMNS...: writes seeded F32 noise from 0 to 1, as safetensors or as GGUF.
# The tensor "stacks" is U8 zeros.
tensors() {
  python3 - "$@" <<'END'
import array, json, math, random, struct, sys
random.seed(0)
def string(text):
    return struct.pack("<Q", len(text)) + text.encode()
header, data = {}, b""
gguf = struct.pack("<4sIQQ", b"GGUF", 3, len(sys.argv) - 2, 2)
gguf += string("general.architecture") + struct.pack("<I", 8) + string("llama")
gguf += string("llama.block_count") + struct.pack("<II", 4, 1)
for name, sizes in (argument.split("=") for argument in sys.argv[2:]):
    shape = [int(size) for size in sizes.split("x")]
    values = array.array("f", (random.random() for _ in range(math.prod(shape)))).tobytes()
    dtype, values = ("U8", bytes(shape[0])) if name == "stacks" else ("F32", values)
    begin, data = len(data), data + values
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(data)]}
    gguf += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, begin)
text = json.dumps(header).encode()
start = struct.pack("<Q", len(text)) + text
if sys.argv[1].endswith(".gguf"):
    start = gguf + bytes(-len(gguf) % 32)
open(sys.argv[1], "wb").write(start + data)
END
}

# header FILE: prints the JSON at the start of a safetensors file.
header() {
  dd if="$1" iflag=skip_bytes,count_bytes skip=8 count=$(($(od -An -tu8 -N8 "$1"))) status=none
}

checkpoints() {
  mkdir model
  echo '{}' >model/config.json
  tensors model/model.safetensors layers.{0,1}.{q,k,v}.weight=64x128
  local run=(quantize model --recipe w3a16 --ignore '.*\.k' --ignore 'layers\.1\.v' -q)
  quantctl "${run[@]}" -o folder --dry-run --report dry.json
  holds '.forecast | .memory_bytes > 0 and .disk_bytes > 3 * 32768 and .free_disk_bytes > 0' \
    dry.json
  quantctl "${run[@]}" -o folder --restart --report report.json
  holds '.model == "model" and .recipe_name == "w3a16" and .given_recipe.rules[0].match
         and (.layers | length) == 3 and all(.layers[]; .format > "")
         and (.advice | type) == "array" and any(.runtimes[]; .name > "")' report.json
  holds '[.left_in_float[] | select(.reason > "" and .bytes == 32768).name] | sort ==
         ["layers.0.k.weight", "layers.1.k.weight", "layers.1.v.weight"]' report.json
  holds '[.errors_by_block, .errors_by_kind] | map(map(.layers) | sort) == [[1, 2], [1, 2]]' \
    report.json
  # 128 codes of 3 bits fill 12 words.
  header folder/model.safetensors | holds '.["layers.0.q.weight_packed"].shape == [64, 12]'
  quantctl dequantize folder -o floats --dtype bf16
  holds 'has("quantization_config") | not' floats/config.json
  header floats/model.safetensors |
    holds '.["layers.0.q.weight"] | .dtype == "BF16" and .shape == [64, 128]'
}

gguf_files() {
  local each
  tensors float.gguf blk.0.attn_q.weight=32x256
  # Each preset, with the bytes that its type takes for 256 weights.
  for each in q2_k=84 q3_k_{s,m,l}=110 iq4_xs=136 {iq4_nl,q4_0,q4_k_s,q4_k_m}=144 q4_1=160 \
    {q5_0,q5_k_s,q5_k_m}=176 q5_1=192 q6_k=210 {mxfp4_moe,q8_0}=272; do
    quantctl quantize float.gguf -o out.gguf --recipe "${each%=*}" --report gguf.json -q
    holds ".totals | .bytes_after == 32 * ${each#*=} and .sqnr_db > 12" gguf.json
    quantctl presets "${each%=*}-best" | holds "any(.rules[]; .gguf_mix == \"${each%=*}\")"
  done
  quantctl dequantize out.gguf -o back.gguf
  quantctl quantize back.gguf -o again.bin --format gguf --recipe q8_0 -q
  cmp out.gguf again.bin

  tensors inputs.safetensors blk.0.attn_q=2x256
  quantctl observe inputs.safetensors --session importance --moments
  quantctl sessions imatrix importance -o imatrix.gguf
  local run=(quantize float.gguf -o out.gguf --recipe q4_0 -q)
  quantctl "${run[@]}" --report plain.json
  quantctl "${run[@]}" --report weighed.json --imatrix imatrix.gguf
  jq --slurp 'map(.totals.sqnr_db)' plain.json weighed.json | holds '.[0] != .[1] and min > 12'
}

nets() {
  tensors trainer.safetensors input.weight=22528x24 input.bias=24 \
    layer_stacks.l1.linear.{weight=128x16,bias=128} \
    layer_stacks.l2.linear.{weight=256x30,bias=256} \
    layer_stacks.output.linear.{weight=8x32,bias=8}
  tensors sample.safetensors inputs=256x16 stacks=256
  quantctl quantize trainer.safetensors --recipe nnue -o net.nnue --engine 18 \
    --sample sample.safetensors --report net.json -q
  holds '.nnue | .engine == "18" and (.evaluation | .held_out == 256 / 8
         and .error > 0 and .error <= .nearest_error)' net.json
}

restarted_ranks() {
  tensors batch.safetensors a=4x8
  local rank
  for rank in 0 0 1; do
    RANK=$rank WORLD_SIZE=2 TORCHELASTIC_RUN_ID=job \
      quantctl observe batch.safetensors --session ranks
  done
  quantctl sessions show ranks --json >ranks.json
  holds '[.writers[] | [.name[:6], .replaced]] | sort ==
         [["job/0/", false], ["job/0/", true], ["job/1/", false]]' ranks.json
  holds '.entries[0].rows == 12 and all(.writers[]; .host > "" and .active_time)' ranks.json
}

monitoring() {
  local metric
  curl --silent --fail --noproxy '*' --output metrics "http://$(address_of 'serving http')/metrics"
  grep -qx 'quantd_ready 1' metrics
  for metric in connections max_connections log_lines_dropped_total; do
    grep -q "^quantd_$metric " metrics
  done
}

mkdir libraries
: >server.log
quantd --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 \
  --store sqlite:server.db --backend cpu --threads 1 --progress-timeout 1m --stream-window 1MiB \
  --cuda-libraries libraries 2>>server.log &
QUANTD_SERVER=$(address_of serving)
export QUANTD_SERVER
checkpoints
gguf_files
nets
restarted_ranks
monitoring
kill -TERM $!
wait $!

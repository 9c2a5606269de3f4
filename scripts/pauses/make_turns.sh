#!/usr/bin/env bash
# usage: make_turns.sh OUT
# Copies recorded sentences for `evaluate --only pauses` into OUT/english and OUT/other. They are the one-sentence
# prompts of Debian's asterisk-core-sounds-en and asterisk-core-sounds-{en,fr,it,ru}-wav.
set -euo pipefail

readonly SOUNDS=/usr/share/asterisk/sounds
readonly OTHERS=(fr_CA_f_June it_IT_m_Carlo ru_RU_f_IvrvoiceRU)
out=${1:?give a folder}
mkdir -p "$out/english" "$out/other"

count=0
zgrep -E '^[a-z-]+: [A-Z][^.?,!]*[.?]\s*$' /usr/share/doc/asterisk-core-sounds-en/*.txt.gz |
  awk -F'[: ]+' 'NF > 7 {print $1 ".wav"}' | LC_ALL=C sort | while read -r file; do
  if ((++count % 2)); then
    cp "$SOUNDS/en_US_f_Allison/$file" "$out/english/turn-$file"
  else
    cp "$SOUNDS/${OTHERS[count / 2 % 3]}/$file" "$out/other/turn-$file"
  fi
done

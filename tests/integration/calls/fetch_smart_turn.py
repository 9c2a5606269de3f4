"""Takes Smart Turn (BSD-2-Clause) out of its makers' wheel into a folder, once, and prints the file's path."""

import subprocess
import sys
import zipfile
from pathlib import Path

MEMBER = "pipecat/audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx"

folder = Path(sys.argv[1])
if not (folder / MEMBER).exists():
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(folder)]
    subprocess.run([*download, "pipecat-ai==1.19.0"], check=True)
    zipfile.ZipFile(next(folder.glob("pipecat_ai-1.19.0-*.whl"))).extract(MEMBER, folder)
print(folder / MEMBER)

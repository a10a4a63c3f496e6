import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"


def test_the_demo_runs_without_torch_or_paddle():
    script = """if True:
        import runpy, sys
        sys.modules.update(torch=None, paddle=None)
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    done = subprocess.run([sys.executable, "-c", script, DEMO], capture_output=True, text=True, check=True)
    assert done.stdout.count("identical, bit for bit") == 2
    assert done.stdout.count("GB/s") == 5

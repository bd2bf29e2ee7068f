import re
import subprocess
import sys

import onav
from onav.doctor import examine
from tests.helpers import ROOT


def test_the_command_prints_the_version_and_imports_no_torch():
    program = "import sys; from onav.cli.main import main; main(['--version']); "
    program += "assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed == f"onav {onav.__version__}\n"


def test_the_doctor_reports_the_same_version():
    assert f"onav {onav.__version__}," in next(examine()).detail


def test_the_changelog_begins_with_this_version():
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == onav.__version__

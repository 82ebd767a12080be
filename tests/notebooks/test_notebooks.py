"""The notebooks run in a real kernel. To save new outputs: `python -m tests.notebooks.test_notebooks`."""

import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def execute(file, folder):
    notebook = nbformat.read(file, as_version=4)
    NotebookClient(notebook, timeout=170, record_timing=False, coalesce_streams=True).execute(cwd=str(folder))
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_and_is_saved_with_its_outputs(file, tmp_path):
    saved = nbformat.read(file, as_version=4)
    assert outputs(saved)
    for output in outputs(saved):
        text = output.get("text") or output["data"]["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/", text), "a saved output holds a local path"
    assert pictures(execute(file, tmp_path)) == pictures(saved)


if __name__ == "__main__":
    for notebook_file in NOTEBOOKS:
        with tempfile.TemporaryDirectory() as scratch:
            executed = execute(notebook_file, scratch)
        for cell in executed.cells:
            if cell.cell_type == "code":  # libraries' warnings name the files of whoever ran it
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(executed, notebook_file)

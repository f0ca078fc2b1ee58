from IPython.core.interactiveshell import InteractiveShell

from workbench.graph.programs.source import source_line


def test_a_line_of_a_notebook_is_named_by_its_cell():
    shell = InteractiveShell.instance()
    try:
        shell.run_cell("def forward(x):\n    return x.relu()\n", store_history=True)
        file = shell.user_ns["forward"].__code__.co_filename
        assert source_line((file, 2)) == "Cell In[1], line 2: return x.relu()"
    finally:
        InteractiveShell.clear_instance()

from mlsys_kit.cli import app

app(prog_name="mlsys-kit")

from sagas.console.cli import main

main(prog_name="sagas")

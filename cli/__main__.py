from resledger.cli.main import main

main()

from onav.cli.main import main

raise SystemExit(main())

version: "2"

run:
  build-tags: [bench, disable_grpc_modules]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard
  enable: [depguard, errorlint, misspell, revive, unconvert]

  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\('

  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]

    revive:
      rules:
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: increment-decrement
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-naming

    # Which of our packages each package may import. Tests may import any.
    # An entry covers sub-packages too, unless it ends in $.
    depguard:
      rules:
        leaves:
          list-mode: lax
          files: ["**/internal/change/**", "**/internal/lab/**", "!$test"]
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: change and lab import nothing of ours
        contracts:
          list-mode: lax
          files: ["**/internal/spec/**", "**/internal/connector/*.go", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: spec and connector import only change
        systems:
          list-mode: lax
          files: ["**/internal/connector/*/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/compare
            - github.com/tailrace/tailrace/internal/connector
            - github.com/tailrace/tailrace/internal/lake
            - github.com/tailrace/tailrace/internal/relational
            - github.com/tailrace/tailrace/internal/webapi
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: a connector imports only the contracts, lake, relational and webapi
        toolkits:
          list-mode: lax
          files: ["**/internal/relational/**", "**/internal/webapi/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/connector$
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: relational and webapi import only the contracts
        lake:
          list-mode: lax
          files: ["**/internal/lake/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/connector$
            - github.com/tailrace/tailrace/internal/lake
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: lake imports only the contracts
        shape:
          list-mode: lax
          files: ["**/internal/shape/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/spec
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: shape imports only change and spec
        modes:
          list-mode: lax
          files: ["**/internal/mode/**", "**/internal/compare/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/compare
            - github.com/tailrace/tailrace/internal/connector$
            - github.com/tailrace/tailrace/internal/spec
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: mode and compare import the contracts, never a system
        engine:
          list-mode: lax
          files: ["**/internal/engine/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/connector$
            - github.com/tailrace/tailrace/internal/engine
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: the engine imports the contracts, never a system
        commands:
          list-mode: lax
          files: ["**/internal/cli/**", "**/internal/demo/**", "!$test"]
          allow:
            - github.com/tailrace/tailrace/internal/change
            - github.com/tailrace/tailrace/internal/connector$
            - github.com/tailrace/tailrace/internal/demo
            - github.com/tailrace/tailrace/internal/engine
            - github.com/tailrace/tailrace/internal/mode
            - github.com/tailrace/tailrace/internal/shape
            - github.com/tailrace/tailrace/internal/spec
          deny:
            - pkg: github.com/tailrace/tailrace/
              desc: only cmd/tailrace lists the connectors

package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/spec"
)

func (a *app) connectorsCommand() *cobra.Command {
	type system struct {
		Name      string      `json:"name"`
		Schemes   []string    `json:"schemes"`
		Roles     []spec.Role `json:"roles"`
		Settings  []string    `json:"settings"`
		Abilities string      `json:"abilities"`
		TestedOn  string      `json:"tested_on"`
	}
	return &cobra.Command{
		Use:   "connectors",
		Short: "List the systems, what each can do, and what it was tested against",
		Args:  noArguments,
		RunE: func(*cobra.Command, []string) error {
			var systems []system
			var blocks []string
			for _, k := range a.kinds {
				systems = append(systems, system{k.Name, k.Schemes, roles(k), append([]string{}, k.Settings...), k.Abilities, k.TestedOn})
				rows := [][]string{{"  URL", strings.Join(k.Schemes, ": or ") + ":"}, {"  can do", k.Abilities}, {"  tested on", k.TestedOn}}
				if len(k.Settings) > 0 {
					rows = append(rows, []string{"  settings", strings.Join(k.Settings, ", ")})
				}
				blocks = append(blocks, fmt.Sprintf("%s %s\n%s", k.Name, roles(k), grid(rows)))
			}
			return a.result(systems, strings.Join(blocks, "\n"))
		},
	}
}

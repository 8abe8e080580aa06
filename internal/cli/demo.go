package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/demo"
	"github.com/tailrace/tailrace/internal/spec"
)

func (a *app) demoCommand() *cobra.Command {
	var dir, duration string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Mirror a busy SQLite shop to a lake, then compare the two",
		Args:  noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			length, err := spec.ParseDuration(duration)
			if err != nil {
				return spec.Place("--duration").Wrap(err)
			}
			if strings.Contains(dir, "?") {
				return usage("--dir: a URL cannot name a folder with ? in its name").WithFix("choose another folder")
			}
			if dir == "" {
				if dir, err = os.MkdirTemp("", "tailrace-demo-"); err != nil {
					return fmt.Errorf("making a folder for the demo: %w", err)
				}
			}
			return a.demo(cmd.Context(), dir, length)
		},
	}
	cmd.Flags().StringVar(&dir, "dir", "", "keep the shop and its lake in `DIR` (by default a new temporary folder)")
	cmd.Flags().StringVar(&duration, "duration", "10s", "the `TIME` for which the shop is busy")
	return cmd
}

// demoResult is how a demo ended.
type demoResult struct {
	Shop         string            `json:"shop"`
	Lake         string            `json:"lake"`
	Transactions int64             `json:"transactions"`
	Exact        bool              `json:"exact"`
	Tables       []demo.Comparison `json:"tables"`
}

func (a *app) demo(ctx context.Context, dir string, length time.Duration) error {
	shop, err := demo.Open(ctx, dir)
	if err != nil {
		return err
	}
	defer shop.Close()
	d := new(definition)
	if d.Pipeline, err = a.fromURLs("sqlite:"+shop.File, "delta:"+shop.Lake); err != nil {
		return err
	}
	if err := a.name(d); err != nil {
		return err
	}
	result := demoResult{Shop: shop.File, Lake: shop.Lake}

	a.log.Info(fmt.Sprintf("the shop is open for %s: orders are placed, shipped and cancelled", length))
	busy, closeShop := context.WithTimeout(ctx, length)
	defer closeShop()
	var trader sync.WaitGroup
	var tradeErr error
	trader.Go(func() {
		defer closeShop()
		result.Transactions, tradeErr = shop.Trade(busy)
	})
	// A signal closes the shop early, and the demo still ends with its comparison.
	ctx = context.WithoutCancel(ctx)
	err = a.opened(func(_ context.Context, p *pipeline) error {
		_, err := a.run(busy, p, false, false)
		return err
	})(ctx, d)
	closeShop()
	trader.Wait()
	if err = errors.Join(err, tradeErr); err != nil {
		return err
	}

	a.log.Info("the shop is closed: catching up, then comparing every row")
	err = a.opened(func(ctx context.Context, p *pipeline) (err error) {
		if _, err = a.run(ctx, p, true, false); err == nil {
			result.Tables, err = shop.Compare(ctx, p.config.Targets[0].Target.Scan)
		}
		return err
	})(ctx, d)
	if err != nil {
		return err
	}
	result.Exact = !slices.ContainsFunc(result.Tables, func(c demo.Comparison) bool { return c.Missing+c.Extra > 0 })
	if err = a.result(result, result.text(d)); err == nil && !result.Exact {
		return errReported
	}
	return err
}

func (r demoResult) text(d *definition) string {
	rows := [][]string{{"TABLE", "ROWS", "COPY"}}
	for _, c := range r.Tables {
		verdict := "equal"
		if c.Missing+c.Extra > 0 {
			verdict = fmt.Sprintf("%s missing and %s extra, such as (%s)", count(c.Missing), count(c.Extra), harmless(c.Example))
		}
		rows = append(rows, []string{c.Table, count(c.Rows), verdict})
	}
	verdict := "the lake equals the shop, row by row"
	if !r.Exact {
		verdict = "the lake DIFFERS from the shop"
	}
	return fmt.Sprintf(`%s
After %s, %s.

  shop  %s
  lake  %s (a Delta table in each folder under main)

Try next:
  %s
  %s
  tailrace run postgres://USER@HOST/DATABASE delta:./lake
`, grid(rows), plural(r.Transactions, "transaction"), verdict, harmless(r.Shop), harmless(r.Lake),
		harmless(d.command("status")), harmless(d.command("run")))
}

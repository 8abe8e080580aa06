package demo

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"time"
)

// The shop's business, each piece with a random number as ?1.
var (
	place = []string{
		`INSERT INTO orders (customer_id, status, placed_at) VALUES (1 + ?1 % 5000, 'placed', datetime('now'))`,
		`INSERT INTO order_lines SELECT (SELECT max(id) FROM orders), key + 1, 1 + (?1 + key) % 500, value FROM json_each('[1, 2]')`,
		`UPDATE products SET stock = stock - 1 WHERE id = 1 + ?1 % 500`,
		`UPDATE products SET stock = stock - 2 WHERE id = 1 + (?1 + 1) % 500`,
		`UPDATE customers SET orders = orders + 1 WHERE id = 1 + ?1 % 5000`,
	}
	ship = []string{
		`UPDATE orders SET status = 'shipped', note = 'parcel ' || ?1 WHERE id = 1 + ?1 % (SELECT max(id) FROM orders)`,
	}
	cancel = []string{
		`DELETE FROM order_lines WHERE order_id = 1 + ?1 % (SELECT max(id) FROM orders)`,
		`DELETE FROM orders WHERE id = 1 + ?1 % (SELECT max(id) FROM orders)`,
	}
	business = [][]string{place, place, ship, ship, cancel}
)

// Trade inserts, updates and deletes until ctx ends, and returns the number of transactions.
func (s *Shop) Trade(ctx context.Context) (transactions int64, err error) {
	tick := time.NewTicker(10 * time.Millisecond)
	defer tick.Stop()
	// The transaction under way is finished.
	finish := context.WithoutCancel(ctx)
	for ctx.Err() == nil {
		err := s.transact(finish, func(tx *sql.Tx) error {
			for _, statements := range business {
				n := rand.Int32()
				for _, statement := range statements {
					if _, err := tx.ExecContext(finish, statement, n); err != nil {
						return err
					}
				}
			}
			return nil
		})
		if err != nil {
			return transactions, fmt.Errorf("writing to the shop: %w", err)
		}
		transactions++
		<-tick.C
	}
	return transactions, nil
}

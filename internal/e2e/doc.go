// Package e2e tests the built program as a user meets it: against real servers,
// through its commands and signals, with the copies read by independent readers.
package e2e

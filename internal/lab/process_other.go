//go:build !linux

package lab

import "os/exec"

// Elsewhere a killed test binary leaves its children, and root cannot run servers.

func dieWithParent(*exec.Cmd) {}

func runAsServerUser(*exec.Cmd) error { return nil }

func giveToServerUser(string) error { return nil }

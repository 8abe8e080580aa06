package lab

import (
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

func dieWithParent(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	// Unlike SIGKILL, this lets PostgreSQL free its shared memory.
	cmd.SysProcAttr.Pdeathsig = syscall.SIGQUIT
}

// serverUser is nobody for root, whom PostgreSQL refuses, and nil for others.
func serverUser() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, err
	}
	uid, err := strconv.ParseUint(nobody.Uid, 10, 32)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.ParseUint(nobody.Gid, 10, 32)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, err
}

func runAsServerUser(cmd *exec.Cmd) error {
	owner, err := serverUser()
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: owner}
	return err
}

func giveToServerUser(path string) error {
	owner, err := serverUser()
	if owner == nil || err != nil {
		return err
	}
	return os.Chown(path, int(owner.Uid), int(owner.Gid))
}

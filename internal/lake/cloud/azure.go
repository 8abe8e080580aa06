package cloud

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"gocloud.dev/blob/azureblob"
)

const (
	azureLogin  = "set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING, run az login, or give this machine an identity"
	azureAccess = "check the credentials; an identity needs the role Storage Blob Data Contributor, and a SAS the permissions rcwdl"
)

// openAzure uses the Blob API, which an account with a hierarchical namespace serves too.
func openAzure(ctx context.Context, host string, settings map[string]string) (*client, error) {
	name, server, _ := strings.Cut(host, "@")
	account, domain, _ := strings.Cut(server, ".dfs.")
	key, sas, endpoint := azureVariables(account)
	if settings["sas_token"] != "" {
		key, sas = "", settings["sas_token"]
	}
	address := strings.TrimSuffix(cmp.Or(settings["endpoint"], endpoint, "https://"+account+".blob."+domain), "/") + "/" + name
	api, err := azureClient(ctx, address, account, key, sas)
	if err != nil {
		return nil, noCredentials(err, azureLogin)
	}
	b, err := azureblob.OpenBucket(ctx, api, nil)
	return &client{Bucket: b, reply: azureReply, access: azureAccess}, err
}

// azureVariables reads the environment, less what is meant for another account.
func azureVariables(account string) (key, sas, endpoint string) {
	if cmp.Or(os.Getenv("AZURE_STORAGE_ACCOUNT"), account) == account {
		key, sas = os.Getenv("AZURE_STORAGE_KEY"), os.Getenv("AZURE_STORAGE_SAS_TOKEN")
	}
	fields := map[string]string{}
	for field := range strings.SplitSeq(os.Getenv("AZURE_STORAGE_CONNECTION_STRING"), ";") {
		name, value, _ := strings.Cut(field, "=")
		fields[name] = value
	}
	if endpoint = fields["BlobEndpoint"]; fields["AccountName"] != account && !strings.Contains(endpoint, "//"+account+".") {
		return key, sas, ""
	}
	if key+sas == "" {
		key, sas = fields["AccountKey"], fields["SharedAccessSignature"]
	}
	return key, sas, endpoint
}

func azureClient(ctx context.Context, address, account, key, sas string) (*container.Client, error) {
	options := &container.ClientOptions{ClientOptions: azcore.ClientOptions{
		Transport: newHTTPClient(),
		Retry:     policy.RetryOptions{MaxRetries: attempts - 1, RetryDelay: 200 * time.Millisecond, MaxRetryDelay: maxBackoff},
		Telemetry: policy.TelemetryOptions{Disabled: true},
	}}
	switch {
	case key != "":
		shared, err := container.NewSharedKeyCredential(account, key)
		if err != nil {
			return nil, errors.New("the account key is not in base64")
		}
		return container.NewClientWithSharedKeyCredential(address, shared, options)
	case sas != "":
		return container.NewClientWithNoCredential(address+"?"+strings.TrimPrefix(sas, "?"), options)
	}
	identity, err := azidentity.NewDefaultAzureCredential(nil)
	if err != nil {
		return nil, err
	}
	if _, err := identity.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{"https://storage.azure.com/.default"}}); err != nil {
		return nil, err
	}
	return container.NewClient(address, identity, options)
}

func azureReply(err error) reply {
	e, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return reply{}
	}
	if e.ErrorCode == "ContainerNotFound" {
		return reply{status: e.StatusCode, code: noBucket}
	}
	return reply{status: e.StatusCode, code: e.ErrorCode}
}
